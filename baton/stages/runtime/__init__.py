"""What the replicas of every kind have in common: their life cycle, their watchdog and their weights."""
