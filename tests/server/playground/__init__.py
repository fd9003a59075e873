"""The page in real browsers. As a package, these tests share one browser and close it when they end."""
