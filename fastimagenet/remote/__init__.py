"""Stores and run folders that live on S3. Training itself only ever sees local folders."""
