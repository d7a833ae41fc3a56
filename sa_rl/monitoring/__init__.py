"""The logging schedule, metric collection and metric history of an agent's runs."""
