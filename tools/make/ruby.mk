# The Ruby gem. Its tests run outside the checkout, against the installed gem and library.
.PHONY: gem lint-ruby test-ruby
LINTS += lint-ruby
TESTS += test-ruby

gem:
	mkdir -p $(BUILD)
	gem build -C ruby vmmpool.gemspec --output $(BUILD)/vmmpool.gem

# Distributions give the rbs command different names, so it is run as a library.
lint-ruby:
	cd ruby && rubocop --cache false
	ruby -rrbs -rrbs/cli -e 'RBS::CLI.new(stdout: $$stdout, stderr: $$stderr).run(ARGV)' \
	  -- -I ruby/sig validate --silent

test-ruby: lib sim
	ruby/test/run
