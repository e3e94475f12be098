# docker compose -f docker/compose.yaml up -d
# docker compose -f docker/compose.yaml exec -u researcher -w /home/researcher lab bash
services:
  lab:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {SUITE: trixie}  # Slurm 24.11; forky has 26.05
    command: ['{"racks": 3}']
    hostname: lab
    network_mode: none
    cap_add: [SYS_ADMIN, NET_ADMIN]
    security_opt: [apparmor=unconfined]
    devices:
      - /dev/null:/dev/nvidia0
      - /dev/null:/dev/nvidia1
      - /dev/null:/dev/nvidia2
      - /dev/null:/dev/nvidia3
