"""Where the config is."""

DEFAULT_CONFIG = "/etc/slurm/nvl.yaml"
CONFIG_VARIABLE = "SLURM_NVL_CONFIG"
