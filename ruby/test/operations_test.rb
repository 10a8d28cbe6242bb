# frozen_string_literal: true

require_relative "helper"

# The Ruby column of docs/operations.md.
class OperationsTest < PoolTest
  def test_each_name_and_keyword_exists
    head, _, *rows = File.readlines("#{WORK}/operations.md", encoding: "UTF-8").grep(/^\|/).map { _1.split(/ *\| */) }
    calls = rows.flat_map { _1[head.index("Ruby")].scan(/`(?:(\w+)([.#]))?([\w?]+)(.*?)`/) }
    refute_empty calls
    calls.each do |owner, separator, name, arguments|
      keywords = find(owner, separator, name).parameters.filter_map { |type, keyword| keyword.name if type == :key }
      assert_empty arguments.scan(/(\w+):/).flatten - keywords, "#{owner}#{separator}#{name}"
    end
  end

  private

  def find(owner, separator, name)
    scope = owner ? VmmPool.const_get(owner, false) : VmmPool
    return scope.instance_method(:initialize) if name == "new"

    separator == "#" ? scope.public_instance_method(name) : scope.public_method(name)
  end
end
