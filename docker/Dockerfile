# The lab as an image. Build it from the top of the repository; compose.yaml says how to run it.
ARG SUITE=trixie
FROM debian:${SUITE}-slim
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge procps iproute2 mount tini python3 python3-click python3-rich python3-yaml python3-clustershell python3-prometheus-client python3-charset-normalizer python3-dateutil python3-jinja2 python3-msgspec python3-urllib3 python3-xxhash
COPY slurm_nvl /opt/slurm-nvl/slurm_nvl
ENV LANG=C.UTF-8 PYTHONPATH=/opt/slurm-nvl
ENTRYPOINT ["tini", "--", "python3", "-m", "slurm_nvl.lab.boot"]
CMD ["{}"]
