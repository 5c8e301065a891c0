"""The kinds of work that a sweep can run. Each is found through its file in conf/workload/."""
