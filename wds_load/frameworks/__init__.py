"""What training frameworks need of a loader. A framework is imported only by its own file."""
