"""What turns images into features. base.py has the interface."""
