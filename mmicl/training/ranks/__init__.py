"""The processes of a job: starting, meeting and stopping them."""
