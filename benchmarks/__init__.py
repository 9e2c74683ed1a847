"""Long runs that measure speed. They are no part of the test suite."""
