"""What a sweep leaves behind: its folder, its comparison, and MLflow's runs."""
