"""From captured graphs to operators with sizes and costs, and from schedules to programs."""
