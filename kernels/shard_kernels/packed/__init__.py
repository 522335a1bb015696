"""The one form in which every quantised matrix reaches the kernels, and the ways into it."""
