"""Running a schedule, on threads or on a cluster."""
