"""What every layer above shares: specs, statistics, masks, collectives and torch's hooks."""
