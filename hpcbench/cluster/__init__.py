"""What hpcbench finds out about a cluster from inside a job."""
