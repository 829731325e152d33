"""`tune`: trials of different settings, one after another inside one job."""
