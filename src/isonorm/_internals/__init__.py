"""Every private hook of torch that isonorm relies on, so that an upgrade has one place to check."""
