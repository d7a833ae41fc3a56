"""What an agent consists of: its algorithm, its configuration, its run state and its trainer."""
