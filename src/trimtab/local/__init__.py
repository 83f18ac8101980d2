"""A model in this process: engines, the planner, the scheduler and drafts, and the library that joins them."""
