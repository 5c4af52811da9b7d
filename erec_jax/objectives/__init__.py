"""What each training stage learns, as a task for the trainer."""
