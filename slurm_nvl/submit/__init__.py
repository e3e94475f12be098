"""The sbatch wrapper and the Lua plugins."""
