package repairgym;

import java.lang.reflect.Modifier;
import java.nio.file.*;
import java.util.*;
import org.junit.runner.*;
import org.junit.runner.manipulation.*;
import org.junit.runner.notification.*;
import org.junit.runners.model.TestTimedOutException;

/** Runs JUnit 3 and 4 tests. The arguments are three files of lines: classes, wanted tests and finished tests. */
public class JunitHarness extends RunListener {
    private final Harness harness;
    private Description running;
    private String status;
    private Throwable failure;

    private JunitHarness(Harness harness) {
        this.harness = harness;
    }

    public static void main(String[] arguments) throws Exception {
        Harness harness = new Harness();
        final Set<String> wanted = new HashSet<>(Files.readAllLines(Paths.get(arguments[1])));
        final Set<String> finished = new HashSet<>(Files.readAllLines(Paths.get(arguments[2])));
        Filter filter = new Filter() {
            public boolean shouldRun(Description test) {
                if (test.getMethodName() == null) return true;
                return !finished.contains(name(test)) && (wanted.isEmpty() || wanted.contains(name(test)));
            }

            public String describe() {
                return "the task's tests";
            }
        };
        for (String className : Files.readAllLines(Paths.get(arguments[0]))) {
            RunNotifier notifier = new RunNotifier();
            notifier.addListener(new JunitHarness(harness));
            try {
                Class<?> type = Class.forName(className, false, JunitHarness.class.getClassLoader());
                if (Modifier.isAbstract(type.getModifiers())) continue;
                Runner runner = Request.aClass(type).getRunner();
                filter.apply(runner);
                runner.run(notifier);
            } catch (NoTestsRemainException done) {
                continue;
            } catch (ClassNotFoundException | LinkageError error) {
                harness.finish(className, "failed", error);
            }
        }
        harness.send("\"complete\": true");
        harness.checkAndHalt();
    }

    static String name(Description test) {
        return test.getMethodName() == null ? test.getClassName() : test.getClassName() + "::" + test.getMethodName();
    }

    public void testStarted(Description test) {
        running = test;
        status = "passed";
        failure = null;
        harness.start(name(test));
    }

    public void testFailure(Failure event) {
        note(event, event.getException() instanceof TestTimedOutException ? "timeout" : "failed");
    }

    public void testAssumptionFailure(Failure event) {
        note(event, "skipped");
    }

    public void testIgnored(Description test) {
        harness.finish(name(test), "skipped", null);
    }

    public void testFinished(Description test) {
        harness.finish(name(test), status, failure);
        running = null;
        if (status.equals("timeout")) { // JUnit leaves the test's thread running, at the next test's cost.
            harness.send("\"more\": true");
            Runtime.getRuntime().halt(0);
        }
    }

    private void note(Failure event, String outcome) {
        if (running == null) {
            harness.finish(name(event.getDescription()), outcome, event.getException());
        } else if (failure == null) {
            status = outcome;
            failure = event.getException();
        }
    }
}
