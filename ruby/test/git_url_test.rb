# frozen_string_literal: true

require_relative "helper"

# Bundler installs the gem from a git URL. The other tests use the built gem.
class GitUrlTest < PoolTest
  # Distributions give the bundle command different names, so it is run as a library.
  BUNDLE = ["-W0", "-rbundler", "-rbundler/cli", "-e", "Bundler::CLI.start(ARGV)"].freeze
  SETTINGS = {
    "BUNDLE_GEMFILE" => "#{WORK}/Gemfile",
    "BUNDLE_PATH" => "#{WORK}/bundle",
    "BUNDLE_USER_HOME" => "#{WORK}/bundle-home",
    "BUNDLE_BUILD__VMMPOOL" => "--with-vmmpool-dir=#{WORK}/prefix"
  }.freeze

  def test_the_example_runs_on_the_bundled_gem
    [%w[init], %w[add .], %w[commit --no-verify --no-gpg-sign -m All]].each { |command| git(*command) }
    File.write("#{WORK}/Gemfile", %(gem "vmmpool", git: "file://#{WORK}/checkout"\n))
    ruby(*BUNDLE, "install", env: SETTINGS)
    output = ruby("-W0", "-rbundler/setup", "-e", <<~'RUBY', env: SETTINGS)
      load "examples/buffers.rb"
      puts $LOADED_FEATURES.grep(/vmmpool.*\.so\z/)
    RUBY
    assert_match(%r{\Aread back: hello\n.*^#{Regexp.escape(WORK)}/bundle/}m, output)
  end

  private

  def git(*arguments)
    identity = %w[-c user.name=test -c user.email=test@localhost]
    output, status = Open3.capture2e("git", *identity, *arguments, chdir: "#{WORK}/checkout")
    assert_predicate status, :success?, output
  end
end
