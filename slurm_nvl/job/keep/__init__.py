"""The kept folder (--nvl-keep): the parts that copy it and bring it back, as the job's owner."""
