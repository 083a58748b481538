"""What every layer above shares: statistics, masks and layouts."""
