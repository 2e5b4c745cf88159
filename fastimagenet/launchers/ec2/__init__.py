"""EC2: rent the machines, run on them as over ssh, and give them back."""
