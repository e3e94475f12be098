"""A program that posts the JSON on its standard input to the URL that is its argument.

It sets no time limit: whoever starts it does. A failure is the last line of its standard error.
"""

from __future__ import annotations

import sys
from email.message import Message
from urllib.error import HTTPError
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

# Tried again only if the receiver was not reached or says that it is unavailable. After a broken
# answer it may already have acted, and a second try would page someone twice.
_RETRIES = urllib3.Retry(
    total=3,
    read=False,
    other=0,
    status_forcelist=(429, 502, 503),
    allowed_methods=None,
    backoff_factor=0.5,
    raise_on_status=False,
)


def _connections(url: str) -> urllib3.PoolManager:
    """Return a pool that uses https_proxy or http_proxy, which urllib3 itself ignores."""
    target = urllib3.util.parse_url(url)
    proxy = getproxies().get(target.scheme or "")
    if not proxy or proxy_bypass(target.netloc or ""):
        return urllib3.PoolManager()
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers)


def post(url: str, body: bytes) -> None:
    headers = {"Content-Type": "application/json"}
    try:
        answer = _connections(url).request(
            "POST", url, body=body, headers=headers, retries=_RETRIES, preload_content=False
        )
    except urllib3.exceptions.MaxRetryError as error:
        sys.exit(str(error.reason))  # the error's own text has the URL's path, often a secret
    if answer.status >= 300:
        raise HTTPError(url, answer.status, answer.reason or "", Message(), None)


if __name__ == "__main__":
    post(sys.argv[1], sys.stdin.buffer.read())
