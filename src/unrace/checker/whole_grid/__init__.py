"""What must hold for the whole grid: its classes, their footprints, and the clusters that meet."""
