"""Make a config from a log, a command line or a Hugging Face config.json."""
