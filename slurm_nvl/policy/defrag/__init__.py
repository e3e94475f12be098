"""Moving jobs, so that scattered free nodes make whole slices again."""
