"""What any program needs: files and the console."""
