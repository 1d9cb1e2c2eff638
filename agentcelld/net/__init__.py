"""The gate, which is a cell's only way to the network: a filtering proxy and DNS resolver for each cell.

It runs in the daemon, except for `gateway.py`, which opens listening sockets in the cell's network namespace while the
cell is built. The daemon accepts on those sockets and dials out from the host's network, so the cell needs no route of
its own.

Start at `cell_network.py`, which turns a policy into a `Gate`. `gate.py` accepts connections, `tunnel.py` finds out
what protocol each carries, `http.py` and `http2.py` relay HTTP, `udp.py` relays datagrams, and `ruleset.py` decides
what is allowed. `turns.py` keeps one cell from holding up the others. With net=veth, packets bypass the daemon, and
`veth.py` turns the rules into packet filters for the root helper.
"""
