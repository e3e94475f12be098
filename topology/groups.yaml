# Synthetic. Two groups of racks, each under its own leaf switches. A job too large for one rack
# stays within a group if it fits.
block_sizes: [18, 36]
racks:
  - {name: a1, group: east, nodes: "a1n[01-18]"}
  - {name: a2, group: west, nodes: "a2n[01-18]"}
  - {name: b1, group: east, nodes: "b1n[01-18]"}
