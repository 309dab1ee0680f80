"""One verified local copy per host of a model that lies at a URL, or on a mount that should not be mapped."""
