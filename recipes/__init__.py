"""How a run starts and what it trains."""
