"""What the tests share: the table of norms, the oracle, and inputs."""
