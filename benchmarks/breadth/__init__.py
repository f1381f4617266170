"""Every command, API call and page, on small and large queues."""
