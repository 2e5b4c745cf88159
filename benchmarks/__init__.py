"""Speed measurements. Each compares contenders within one run, since machines and days differ."""
