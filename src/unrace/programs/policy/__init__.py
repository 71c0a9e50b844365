"""What a project with known findings needs: its settings, suppression comments and a baseline."""
