# frozen_string_literal: true

require_relative "lib/vmmpool/version"

Gem::Specification.new do |spec|
  spec.name = "vmmpool"
  spec.version = VmmPool::VERSION
  spec.authors = ["The vmmpool project"]
  spec.summary = "A stream-aware CUDA memory pool, with a drop-in allocator for cumo"
  # RubyGems writes "MIT OR Apache-2.0" as a list.
  spec.licenses = ["MIT", "Apache-2.0"]
  spec.required_ruby_version = ">= 3.1"
  spec.requirements = ["libvmmpool and its header, from `make install`"]
  spec.files = Dir.glob(["ext/**/*.{c,h,rb}", "lib/**/*.rb", "sig/*.rbs", "LICENSE-*"], base: __dir__)
  spec.extensions = ["ext/vmmpool/extconf.rb", "ext/vmmpool_cumo/extconf.rb"]
  spec.metadata["rubygems_mfa_required"] = "true"
end
