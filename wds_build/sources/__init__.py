"""Where rows come from: finding files, reading them, and one file for each row format."""
