"""Image sets as users keep them, turned into one stream of (name, image bytes, class)."""
