# Synthetic. One tray of r02 is away for repair.
racks:
  - {name: r01, nodes: "r01n[01-18]"}
  - {name: r02, nodes: "r02n[01-06,08-18]"}
