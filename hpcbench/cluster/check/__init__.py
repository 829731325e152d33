"""`hpcbench check`: what its job runs on the nodes, and what is concluded from that."""
