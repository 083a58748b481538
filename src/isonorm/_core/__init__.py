"""What every layer above shares: specs, statistics, masks, layouts and collectives."""
