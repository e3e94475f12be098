# A synthetic inventory of three NVL72 racks.
racks:
  - name: r01
    nodes: r01n[01-18]
  - name: r02
    nodes: r02n[01-18]
  - name: r03
    nodes: r03n[01-18]
