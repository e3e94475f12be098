"""The table of examples in topology/README.md, and generators of node names."""

import re
from pathlib import Path

from hypothesis import strategies as st

FOLDER = Path(__file__).parents[1] / "topology"
TABLE = re.findall(r"^\| ([\w-]+) \| `(.*?)` \|", (FOLDER / "README.md").read_text(), re.M)

_word = st.sampled_from(["n", "gb-", "r1n", "r01n", "a.b", "N_", "0", "x9y"])
_number = st.builds("{:0{}}".format, st.integers(0, 12) | st.integers(95, 105), st.integers(1, 4))
_long = st.sampled_from(["12345678901", "987654321098765432"])
names = st.builds(
    "{}{}{}".format, _word, _number | _long | st.just(""), st.sampled_from(["", "", "", "x"])
)


@st.composite
def _range(draw):
    low = draw(_number)
    return low + draw(st.sampled_from(["", f"-{int(low) + 2}", f"-{int(low) + 6:03}"]))


_brackets = st.lists(_range(), min_size=1, max_size=3).map(lambda each: f"[{','.join(each)}]")
_item = st.lists(st.builds("{}{}".format, _word, _brackets), min_size=1, max_size=2).map("".join)
host_lists = st.lists(_item | _item.map("{}-ib".format) | names, min_size=1, max_size=3).map(
    ",".join
)
