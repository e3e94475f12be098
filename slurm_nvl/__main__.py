from slurm_nvl.cli.main import main

main()
