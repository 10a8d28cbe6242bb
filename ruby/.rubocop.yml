AllCops:
  TargetRubyVersion: 3.1
  NewCops: enable
  SuggestExtensions: false

Style/StringLiterals:
  EnforcedStyle: double_quotes

# mkmf is configured through globals.
Style/GlobalVars:
  Exclude: ["ext/**/*", "test/cumo/*"]

# A test reads best as one sequence of steps.
Metrics:
  Exclude: ["test/**/*"]
