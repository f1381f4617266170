"""Makes the containers that a job starts part of that job."""
