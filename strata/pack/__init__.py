"""Model files: finding, converting and reading them, and their tokenizers and expert profiles."""
