"""`attnkit bench`: suites of cases, in each of which entrants are checked against fp64 and then raced."""
